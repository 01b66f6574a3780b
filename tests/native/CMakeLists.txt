# Tests of the kernels alone, for what Python cannot reach: other processors and the sanitizers.
