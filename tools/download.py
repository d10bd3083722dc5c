"""The same as `densevit download`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["download", *sys.argv[1:]])
