fulmen_add_room(core
  SOURCES console.cpp files.cpp node.cpp option_types.cpp random.cpp safetensors.cpp schema.cpp
          state.cpp text.cpp
  PRIVATE nlohmann_json::nlohmann_json)
