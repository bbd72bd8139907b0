// Runs the cases of driver_test.cpp on the native driver: run_natively PLANS
extern "C" int run_driver_cases(const char* driver, const char* plans);

int main(int count, char** arguments) { return count == 2 ? run_driver_cases("tensorrt", arguments[1]) : 2; }
