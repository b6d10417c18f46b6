"""A matrix product on the cube cores with its epilogue on the vector cores, as one kernel."""
