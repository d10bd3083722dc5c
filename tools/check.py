"""The same as `densevit check`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["check", *sys.argv[1:]])
