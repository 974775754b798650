from longstride.cli import main

main()
