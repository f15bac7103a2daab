from acatool.cli import main

main()
