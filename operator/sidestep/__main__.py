from sidestep.cli.main import main

main()
