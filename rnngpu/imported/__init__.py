"""What models from ONNX and Keras share. Pickles name these modules, which need neither library."""
