cmake_minimum_required(VERSION 3.24)
project(trtcore LANGUAGES CXX)

option(TRTCORE_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
add_compile_options(-Wall -Wextra)
include_directories(csrc)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/PythonPackages.cmake)

# One library for each folder of csrc.
function(trtcore_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS csrc/${folder}/*.cpp)
  add_library(trtcore_${folder} OBJECT ${sources})
endfunction()
foreach(folder common graph network convert runtime ops)
  trtcore_folder(${folder})
endforeach()
target_link_libraries(trtcore_runtime PUBLIC ${CMAKE_DL_LIBS})
target_link_libraries(trtcore_ops PUBLIC torch_stable)

# Everything that running an engine needs. It never links Python.
add_library(trtcore SHARED)
target_link_libraries(trtcore PRIVATE trtcore_common trtcore_runtime trtcore_ops)

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${binding_sources})
target_link_libraries(_C PRIVATE trtcore trtcore_graph trtcore_network trtcore_convert)

install(TARGETS trtcore _C LIBRARY DESTINATION trtcore COMPONENT python)

if(TRTCORE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
