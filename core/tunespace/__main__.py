from tunespace.cli.app import main

main()
