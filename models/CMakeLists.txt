fulmen_add_room(models
  SOURCES gpt.cpp gpt2_folder.cpp labels.cpp language_model.cpp lstm.cpp mlp.cpp resnet.cpp
          transformer.cpp
  USES trainer)
target_include_directories(fulmen_models SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
