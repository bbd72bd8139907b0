# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH="<trtcore's prefix>;<libtorch, or Python's torch folder>"
cmake_minimum_required(VERSION 3.24)
project(run_script LANGUAGES CXX)

find_package(trtcore REQUIRED)
# find_package(Torch) works too, but asks for the CUDA toolkit, which this program does not need.
find_path(TORCH_INCLUDE_DIR torch/script.h REQUIRED)
foreach(name torch torch_cpu c10)
  find_library(${name}_LIBRARY ${name} REQUIRED)
endforeach()

add_executable(run_script run_script.cpp)
target_compile_features(run_script PRIVATE cxx_std_20)
target_include_directories(run_script SYSTEM PRIVATE ${TORCH_INCLUDE_DIR})
target_link_libraries(run_script PRIVATE trtcore::trtcore ${torch_LIBRARY} ${torch_cpu_LIBRARY} ${c10_LIBRARY})
