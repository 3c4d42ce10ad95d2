fulmen_add_library()
