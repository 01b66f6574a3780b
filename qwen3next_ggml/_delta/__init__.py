"""What lies behind `ops`: arrays of any library, the checks, and the two ways to run."""
