from tilewright.tools.cli import main

main()
