"""The same as `densevit predict`."""

import sys

from densevit.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
