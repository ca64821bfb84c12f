// Stands in for MLX's header: kernels cannot log here.
