# The same cases against each driver. They are a shared library, so that both a program with no Python and a Python
# process, which has the other two drivers, can run them. Without a GPU, those on TensorRT are skipped.
add_library(driver_cases SHARED driver_test.cpp)
target_link_libraries(driver_cases PRIVATE trtcore GTest::gtest ${CMAKE_DL_LIBS})

set(plans ${CMAKE_CURRENT_BINARY_DIR}/plans)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME Drivers.plans COMMAND ${Python_EXECUTABLE} ${here}/make_plans.py ${plans})
set_tests_properties(Drivers.plans PROPERTIES FIXTURES_SETUP plans)

set(in_python ${Python_EXECUTABLE} ${here}/run_in_python.py $<TARGET_FILE:driver_cases>)
add_test(NAME Drivers.reference COMMAND ${in_python} reference ${plans})
add_test(NAME Drivers.bindings COMMAND ${in_python} tensorrt ${plans})
set(drivers Drivers.reference Drivers.bindings)

if(TensorRT_FOUND)
  add_executable(run_natively run_natively.cpp)
  target_link_libraries(run_natively PRIVATE driver_cases)
  add_test(NAME Drivers.native COMMAND run_natively ${plans})
  add_test(NAME Drivers.example COMMAND ${Python_EXECUTABLE} ${here}/check_example.py ${CMAKE_COMMAND}
                                        ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/examples/cpp)
  set_tests_properties(Drivers.example PROPERTIES SKIP_RETURN_CODE 77)
  list(APPEND drivers Drivers.native)
endif()
set_tests_properties(${drivers} PROPERTIES FIXTURES_REQUIRED plans SKIP_RETURN_CODE 77)
