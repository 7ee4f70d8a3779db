load_from:
  - python_module:
      module_name: histo_platform.definitions
      location_name: histo
