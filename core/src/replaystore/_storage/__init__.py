"""The storage base class, its bookkeeping and the two in-memory backends."""
