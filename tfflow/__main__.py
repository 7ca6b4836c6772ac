from tfflow.cli.main import main

main()
