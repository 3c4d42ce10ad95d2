fulmen_add_room(models SOURCES gpt.cpp mlp.cpp transformer.cpp USES trainer)
