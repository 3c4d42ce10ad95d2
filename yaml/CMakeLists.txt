fulmen_add_room(yaml
  SOURCES interpolation.cpp overrides.cpp yaml.cpp yaml_writer.cpp
  USES core
  PRIVATE yaml-cpp::yaml-cpp)
