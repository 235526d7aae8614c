"""`python -m stateline`."""

from stateline.cli import main

if __name__ == "__main__":
    main()
