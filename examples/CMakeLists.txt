foreach(name amp_loop cartpole gan own_callback own_module own_plugin plain_loop serve_while_training)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE fulmen::fulmen)
  target_compile_options(${name} PRIVATE -O0) # Only their compile time matters.
  fulmen_enable_warnings(${name})
endforeach()

# What `fulmen init` writes, so that it is linted and compiled with warnings as errors too.
add_library(starter OBJECT ../cli/starter/main.cpp)
target_link_libraries(starter PRIVATE fulmen::fulmen)
target_compile_options(starter PRIVATE -O0)
fulmen_enable_warnings(starter)
