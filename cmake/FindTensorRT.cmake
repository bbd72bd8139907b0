# Finds the SDK of TensorRT-RTX or classic TensorRT, under TensorRT_ROOT or in the system's folders.
#
# Sets TensorRT_FOUND, TensorRT_VERSION and TensorRT_LIBRARY, and defines the target TensorRT::Headers.
# The library may also be the one in NVIDIA's Python wheel, which has no headers and no unversioned link.

find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h PATH_SUFFIXES include)

if(TensorRT_INCLUDE_DIR)
  file(STRINGS "${TensorRT_INCLUDE_DIR}/NvInferVersion.h" _tensorrt_lines REGEX "^#define")
  set(TensorRT_VERSION "")
  foreach(_part MAJOR MINOR PATCH)
    string(REGEX MATCH "(NV_TENSORRT_${_part}|TRT_${_part}_[A-Z]+) +([0-9]+)" _ "${_tensorrt_lines}")
    list(APPEND TensorRT_VERSION ${CMAKE_MATCH_2})
  endforeach()
  list(GET TensorRT_VERSION 0 _major)
  list(JOIN TensorRT_VERSION . TensorRT_VERSION)
  if(_tensorrt_lines MATCHES "TRT_MAJOR_RTX")
    set(_name tensorrt_rtx)
    set(_wheel tensorrt_rtx_libs)
    set(_oldest 1.6)
  else()
    set(_name nvinfer)
    set(_wheel tensorrt_libs)
    set(_oldest 10.3)
  endif()
  if(TensorRT_VERSION VERSION_GREATER_EQUAL _oldest)
    set(TensorRT_RECENT_ENOUGH ON)
  endif()

  find_library(TensorRT_LIBRARY NAMES lib${_name}.so.${_major} ${_name} NAMES_PER_DIR
               HINTS ENV LD_LIBRARY_PATH PATHS "${Python_SITELIB}/${_wheel}" PATH_SUFFIXES lib lib64)
  # TensorRT's headers include this one.
  find_path(TensorRT_CUDA_INCLUDE_DIR cuda_runtime_api.h
            HINTS "${TensorRT_INCLUDE_DIR}" "${CUDAToolkit_ROOT}" ENV CUDA_HOME ENV CUDA_PATH
            PATHS /usr/local/cuda PATH_SUFFIXES include)
endif()

set(_required TensorRT_INCLUDE_DIR)
if(TensorRT_INCLUDE_DIR)
  list(APPEND _required TensorRT_LIBRARY TensorRT_CUDA_INCLUDE_DIR TensorRT_RECENT_ENOUGH)
endif()
include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  TensorRT REQUIRED_VARS ${_required} VERSION_VAR TensorRT_VERSION
  REASON_FAILURE_MESSAGE "The native driver needs TensorRT-RTX 1.6 or TensorRT 10.3, or later, and CUDA's headers.")

if(TensorRT_FOUND AND NOT TARGET TensorRT::Headers)
  add_library(TensorRT::Headers INTERFACE IMPORTED)
  target_include_directories(TensorRT::Headers INTERFACE "${TensorRT_INCLUDE_DIR}" "${TensorRT_CUDA_INCLUDE_DIR}")
endif()
