# The tests of the GPU's path, which `ctest -C Gpu -L gpu` runs: on a card in a build with CUDA, and
# else on the simulator. Many share a process, since a fault may show only in a later fit.
set(program fulmen_tests)
if(NOT FULMEN_CUDA)
  set(program simulated_tests)
endif()

# A test of ONE_GPU is shown only the first, so that `devices: auto` starts no job.
function(add_gpu_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "ONE_GPU" "ENVIRONMENT" "SUITES;EXCEPT")
  list(JOIN arg_SUITES ":" suites)
  list(JOIN arg_EXCEPT ":" except)
  add_test(NAME Gpu.${name} CONFIGURATIONS Gpu COMMAND ${program} --gtest_filter=${suites}-${except})
  set(variables OMP_NUM_THREADS=1 ${arg_ENVIRONMENT})
  if(arg_ONE_GPU)
    list(APPEND variables CUDA_VISIBLE_DEVICES=0)
  endif()
  set_tests_properties(Gpu.${name} PROPERTIES LABELS gpu ENVIRONMENT "${variables}")
endfunction()

add_gpu_tests(Reference SUITES Case/Reference.* EXCEPT *.AgreesWithLightning/*)
add_gpu_tests(Combinations SUITES Drawn/Combination.*)
add_gpu_tests(Ranks
  SUITES CallbacksOnRanks.* LoopOnRanks.* MetricOnRanks.* StepOnRanks.* *SyncBatchNorm* Zero.*
    EightBitOnRanks.* NonFiniteOnRanks.* OverflowOnRanks.*
  EXCEPT *Sparse* *.BucketsLeaveWhile*)
add_gpu_tests(Classes ONE_GPU SUITES *OnDevice* CompareLayers.* LanguageModels.*
  EXCEPT CardRules* Case/* *Waits*)
# The others seed the GPU's generator from another thread.
add_gpu_tests(Predictor ONE_GPU SUITES Predicting.* Snapshot.* EXCEPT *.Samples* *.ServesWhile*)
add_gpu_tests(Waits ONE_GPU SUITES WaitsOnDevice.* *.NeverWaitsInAStepOnDevice/*)
add_gpu_tests(WaitsOnRanks SUITES WaitsOnRanksOnDevice.*)
add_gpu_tests(Rules SUITES CardRulesOnDevice.* Simulator.*)

set(step_suites Automatic.* *Averaging.* *Backbone*.* *BackwardCode.* *Clip.* Closure.* Hooks.*
  LearnedClips.* Logging.* Loops.* *Manual*.* Masters.* Monitors.* *Recomput*.* *ScaledGradients.*
  In/Several.* Later.* Spikes.* In/Step.* In/StrayStep.* Validation.* WaitingGradients.*
  CustomFunction.* EightBitAdamW.* In/EightBitResume.* In/NonFinite.* In/OverflowCure.* StochasticRounding.*)
foreach(kernels aten cuda)
  add_gpu_tests(Step.${kernels} ONE_GPU ENVIRONMENT FULMEN_TEST_KERNELS=${kernels}
    SUITES ${step_suites} EXCEPT *Sparse* UnitwiseClip.* Monitors.DeviceStats* Registered/*)
endforeach()
