foreach(name amp_loop gan own_callback own_module plain_loop)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE fulmen::fulmen)
  target_compile_options(${name} PRIVATE -O0) # Only their compile time matters.
  fulmen_enable_warnings(${name})
endforeach()
