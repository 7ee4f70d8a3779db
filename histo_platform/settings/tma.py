"""`[cohorts.NAME.tma]`: marks a cohort's slides as tissue microarrays."""

from histo_platform.settings.section import Section


class TmaSettings(Section):
    pass
