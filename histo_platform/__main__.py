from histo_platform.cli.main import main

main(prog_name="histo")
