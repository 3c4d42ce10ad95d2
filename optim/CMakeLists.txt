fulmen_add_room(optim
  SOURCES adagrad.cpp adam.cpp any_optimizer.cpp archive_state.cpp aten_step.cpp cuda_step.cpp lr_scheduler.cpp
          muon.cpp optimizer.cpp optimizer_state.cpp optimizer_step.cpp plateau.cpp rmsprop.cpp schedules.cpp
          schedules_cyclic.cpp sgd.cpp step_guard.cpp step_trap.cpp table_schedule.cpp update_kernel.cpp
  USES precision)
fulmen_add_cuda_source(optim cuda_kernels.cu cuda_kernels_absent.cpp)
fulmen_has_kernels(fulmen_optim off)

if(FULMEN_CUDA)
  # Without contraction, the rules give the bits that they give on a CPU. The standard is a flag
  # because CMake 3.25.1 does not know that nvcc has it.
  target_compile_options(fulmen_optim PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--fmad=false;--expt-relaxed-constexpr>")
endif()
