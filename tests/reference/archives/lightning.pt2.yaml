# Written by fulmen.export, which replaces this file when it runs again.
model:
  class_path: "Exported"
  init_args: {"path": "lightning.pt2"}
optimizer:
  class_path: "SGD"
  init_args: {"lr": 0.1}
