"""One dense state, in equal parts on the ranks of a process group."""
