"""The same as `densevit search`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["search", *sys.argv[1:]])
