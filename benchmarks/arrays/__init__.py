"""shoal.Communicator against mpi4py, and against the C++ library that it calls."""
