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
                                            trtcore_runtime GTest::gtest_main)
gtest_discover_tests(trtcore_tests DISCOVERY_MODE PRE_TEST)

add_subdirectory(drivers)
