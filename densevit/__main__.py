from densevit.cli import main

main()
