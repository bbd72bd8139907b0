find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  set(INSTALL_GTEST OFF)
  FetchContent_MakeAvailable(googletest)
endif()
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(trtcore_tests ${test_sources})
target_link_libraries(trtcore_tests PRIVATE trtcore_common trtcore_graph trtcore_network trtcore_convert
                                            trtcore_padding trtcore_placement trtcore_runtime GTest::gtest_main)
gtest_discover_tests(trtcore_tests DISCOVERY_MODE PRE_TEST)

file(GLOB stream_sources CONFIGURE_DEPENDS streams/*.cpp)
add_executable(stream_tests ${stream_sources}
                            "$<FILTER:$<TARGET_OBJECTS:trtcore_runtime>,EXCLUDE,/cuda[.]cpp>")
target_link_libraries(stream_tests PRIVATE trtcore_common GTest::gtest_main)
gtest_discover_tests(stream_tests DISCOVERY_MODE PRE_TEST)

# Only Clang has libFuzzer, and `make fuzz` asks for it.
add_executable(fuzz_parsers EXCLUDE_FROM_ALL ../fuzz/parsers.cpp)
target_link_libraries(fuzz_parsers PRIVATE trtcore_common trtcore_runtime)
target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer)

add_subdirectory(drivers)
