# Finds pybind11 and PyTorch's stable ABI in the Python environment, without importing either.

function(find_python_package name folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE found
    RESULT_VARIABLE failed
    ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no ${name}. Install it with: pip install ${name}")
  endif()
  set(${folder} "${found}" PARENT_SCOPE)
endfunction()

find_python_package(pybind11 pybind11_folder)
find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_folder}/share/cmake/pybind11")

find_python_package(torch torch_folder)
add_library(torch_stable INTERFACE)
target_include_directories(torch_stable SYSTEM INTERFACE "${torch_folder}/include")
target_link_libraries(torch_stable INTERFACE "${torch_folder}/lib/libtorch_cpu.so")
# 2.11: a library built against any later release loads on this one too.
target_compile_definitions(torch_stable INTERFACE TORCH_TARGET_VERSION=0x020B000000000000)
