from tunespace.cli import main

main()
