from capsulate.cli import main

main()
