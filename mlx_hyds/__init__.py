"""DeepSeek-V4 and Hy4-Preview on Apple Silicon."""
