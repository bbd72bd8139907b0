# The component "cpp": libtrtcore, and what find_package(trtcore) needs.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Programs call none of its functions, so a linker would otherwise leave it out.
target_link_options(trtcore INTERFACE LINKER:--no-as-needed)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/trtcore)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version_line}")
configure_file(cmake/trtcoreConfig.cmake.in trtcoreConfig.cmake @ONLY)
write_basic_package_version_file(trtcoreConfigVersion.cmake VERSION ${version} COMPATIBILITY AnyNewerVersion)

install(TARGETS trtcore EXPORT trtcoreTargets LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cpp)
install(EXPORT trtcoreTargets NAMESPACE trtcore:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES ${PROJECT_BINARY_DIR}/trtcoreConfig.cmake ${PROJECT_BINARY_DIR}/trtcoreConfigVersion.cmake
        DESTINATION ${package_folder} COMPONENT cpp)
