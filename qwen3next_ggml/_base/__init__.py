"""What every layer needs: argument checks, atomic files, cores."""
