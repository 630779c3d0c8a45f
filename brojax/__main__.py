from brojax.cli import main

main()
