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
foreach(folder common graph placement network convert padding runtime ops)
  trtcore_folder(${folder})
endforeach()
target_link_libraries(trtcore_runtime PUBLIC ${CMAKE_DL_LIBS})
target_link_libraries(trtcore_ops PUBLIC torch_stable)

# The library holds the text of its kernels, to compile them for the GPU in use.
foreach(name elements window resize global_pooling group_norm first_convolution last_convolution hopper tiles recurrence
             quantized_linear quantized_weights)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/kernels/${name}.h)
  file(READ csrc/kernels/${name}.h text)
  string(APPEND kernel_text "${text}")
endforeach()
file(CONFIGURE OUTPUT generated/kernel_text.h @ONLY
     CONTENT "inline constexpr const char* kKernelText = R\"cuda(@kernel_text@using namespace trtcore::kernels;)cuda\";\n")
target_include_directories(trtcore_ops SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)

# Everything that running an engine needs. It never links Python.
add_library(trtcore SHARED)
target_link_libraries(trtcore PRIVATE trtcore_common trtcore_runtime trtcore_ops)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
if(TensorRT_ROOT)
  cmake_path(ABSOLUTE_PATH TensorRT_ROOT NORMALIZE)
endif()
if(TensorRT_ROOT OR NOT "$ENV{TensorRT_ROOT}" STREQUAL "")
  find_package(TensorRT REQUIRED)
else()
  find_package(TensorRT QUIET)
endif()
if(TensorRT_FOUND)
  trtcore_folder(drivers)
  target_link_libraries(trtcore_drivers PRIVATE TensorRT::Headers)
  target_compile_definitions(trtcore_drivers PRIVATE "TRTCORE_TENSORRT_LIBRARY=\"${TensorRT_LIBRARY}\"")
  target_link_libraries(trtcore PRIVATE trtcore_drivers)
else()
  message(STATUS "The native driver, for programs with no Python, is left out: set TensorRT_ROOT to TensorRT's SDK")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${binding_sources})
target_link_libraries(_C PRIVATE trtcore trtcore_graph trtcore_placement trtcore_network trtcore_convert
                                 trtcore_padding)

set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/..")

install(TARGETS trtcore LIBRARY DESTINATION trtcore COMPONENT python)
install(TARGETS _C LIBRARY DESTINATION trtcore/_base COMPONENT python)
include(cmake/InstallPackage.cmake)

if(TRTCORE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
