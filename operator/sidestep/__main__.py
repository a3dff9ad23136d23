from sidestep.app.main import main

main()
