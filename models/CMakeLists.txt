fulmen_add_room(models
  SOURCES gpt.cpp labels.cpp language_model.cpp lstm.cpp mlp.cpp resnet.cpp transformer.cpp
  USES trainer)
