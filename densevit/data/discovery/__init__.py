"""Works out the splits, classes and label encoding of a folder, for `densevit init`."""
