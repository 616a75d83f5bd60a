"""What the code generators share: writers of LLVM and Python source, access patterns and the disk cache."""
