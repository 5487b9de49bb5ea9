destination: registry
visibility: public
recipes: [recipe.yaml]
aliases:
  my-model-onnx: {default: fp16-cuda}
