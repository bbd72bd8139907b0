"""Lists the flags of trtexec and tensorrt_rtx that have no effect here or are refused. docs/migrating.md repeats it."""

from collections.abc import Sequence

from trtcore._spec.foreign import Rule, by_name

# A flag with a value takes precedence over the bare flag.
RULES = (
    Rule("--useCudaGraph", "calls replay a CUDA graph by default"),
    Rule("--explicitBatch --batch=1 --maxBatch=1", "the batch is always an axis of the shapes"),
    Rule("--stronglyTyped --explicitPrecision --strictTypes", "networks are always strongly typed"),
    Rule("--precisionConstraints", "`--layerPrecisions` is always obeyed"),
    Rule("--directIO", "inputs and outputs always have the plain layout"),
    Rule("--profilingVerbosity --nvtxMode", "engines always describe their layers in detail"),
    Rule(
        "--tacticSources --maxTactics --avgTiming --minTiming --heuristic --preview --maxAuxStreams "
        "--tilingOptimizationLevel --l2LimitForTiling --sparsity=enable --sparsity=disable",
        "TensorRT chooses kernels with its own defaults, which matter only for speed and memory",
    ),
    Rule("--decomposableAttentions", "attention that has no fused kernel is written out anyway"),
    Rule("--pluginInstanceNorm --pi --ignoreParsedPluginLibs", "standard operators need no plugins here"),
    Rule("--specializeStrategyDS", "a shape that recurs always gets kernels of its own"),
    Rule("--allowGPUFallback --useDLACore=-1", "engines always run on the GPU"),
    Rule("--profile=0 --useProfile=0", "the shape flags describe one profile, and a call's shapes choose its profile"),
    Rule(
        "--useRuntime=full --tempdir --tempfileControls --asyncFileReader --weightStreamingBudget=-2",
        "TensorRT's full runtime always loads the whole engine from memory",
    ),
    Rule("--noDataTransfers", "transfers are timed only with `--includeDataTransfers`"),
    Rule("--exposeDMA --useManagedMemory", "timed transfers always follow each other, from and to pinned memory"),
    Rule("--useSpinWait --noSpinWait --sleepTime", "timing launches and waits as a PyTorch program does"),
    Rule("--threads", "each stream always has its own thread"),
    Rule("--allocationStrategy --persistentCacheRatio", "trtcore's runtime manages the GPU's memory"),
    Rule("--separateProfileRun", "layers are always timed in a run of their own"),
    Rule("--avgRuns", "the summary covers all calls, and `--exportTimes` lists each"),
    Rule("--monitorMemory", "TensorRT's builder logs nothing here"),
    Rule(
        "--uff --uffInput --uffNHWC --deploy --model --output",
        "TensorRT no longer reads UFF or Caffe models",
        "Convert the model to ONNX, and pass `--onnx`.",
    ),
    Rule("--batch --maxBatch", "TensorRT no longer has an implicit batch", "Use `--shapes` or `--maxShapes`."),
    Rule(
        "--profile",
        "the shape flags describe one profile",
        "Give one range that covers all of them, or list several shapes in the `opt_shape` of a `trtcore.Input`.",
    ),
    Rule("--useProfile", "a call's shapes choose its profile", "Pass `--shapes` that lie within that profile."),
    Rule(
        "--calib --calibProfile --minShapesCalib --optShapesCalib --maxShapesCalib",
        "trtcore measures its own scales, and reads no calibration table",
        "Pass real values with `--loadInputs` or `--inputs`.",
    ),
    Rule("--sparsity", "forcing it would overwrite the model's weights", "Prune the model before you export it."),
    Rule(
        "--profilingVerbosity=none --nvtxMode=none",
        "engines always hold the names of their layers",
        "Rename the model's nodes if their names are secret.",
    ),
    Rule(
        "--refit --refitFromOnnx --dumpRefit --timeRefit --stripWeights --stripAllWeights --weightless",
        "trtcore folds and merges weights, so that an engine's no longer have the model's names",
        "Build again for new weights, or call `update_weights` in Python.",
    ),
    Rule(
        "--versionCompatible --vc --excludeLeanRuntime --useRuntime --leanDLLPath",
        "a plain plan is for the TensorRT release that built it",
        "Write `--saveEngine=model.trtcore`, which is rebuilt under another release.",
    ),
    Rule(
        "--allowWeightStreaming --weightStreamingBudget",
        "engines keep all their weights on the GPU",
        "Make the weights smaller with `--fp16` or `--quantize=int8_weights`.",
    ),
    Rule(
        "--dynamicPlugins --setPluginsToSerialize --enablePluginOverride",
        "plugins only stand for operators that ONNX lacks, and are never written into an engine",
        "Pass `--staticPlugins`, and load the library again wherever the engine runs.",
    ),
    Rule(
        "--useDLACore --buildDLAStandalone --layerDeviceTypes --adjustForDLA --reportCapabilityDLA "
        "--uint8AsymmetricQuantizationDLA",
        "trtcore builds for the GPU only",
        "Leave it out, or use trtexec for the DLA.",
    ),
    Rule(
        "--safe --restricted --consistency --safetyPlugins --dumpKernelText --remoteAutoTuningConfig",
        "trtcore builds no safety-certified engines",
        "Use trtexec for those.",
    ),
    Rule(
        "--distributiveIndependence --errorOnTimingCacheMiss",
        "trtcore does not restrict the kernels that TensorRT may choose",
        "For the same bits in every deployment, ship one engine and call it with one shape.",
    ),
    Rule(
        "--markDebug --markUnfusedTensorsAsDebugTensors --saveDebugTensors --saveAllDebugTensors",
        "trtcore marks no debug tensors",
        "Add the tensors to the model's outputs, or find a wrong operator with `trtcore.diagnose`.",
    ),
    Rule(
        "--loadRefOutputs --refPair --accuracyAlgorithm --accuracyThreshold --atol --rtol",
        "every build is compared with the model itself, within trtcore's own bounds",
        "For a comparison of your own, write the results with `--exportOutput`.",
    ),
    Rule(
        "--tuneBuildRoutes --tuneBuildRouteFile --tuningSearch --tuningCacheFile --tuningResultFile --tuningTimeOut "
        "--saveAllEngines --dryRun --continue --helpBuildRoute --setBuildRoute",
        "trtcore sets no build routes",
        "Pass `tune=True` to `trtcore.compile`.",
    ),
    Rule(
        "--timeDeserialize",
        "loading also compiles kernels, which the command does not time apart",
        "Time `trtcore.load(path).warmup()` in Python.",
    ),
    Rule(
        "--getPlanVersionOnly",
        "trtcore does not read the header of a plain plan",
        "`trtcore inspect` names the release that built a `.trtcore` file.",
    ),
)
_BY_NAME = by_name(RULES)


def screened(words: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Divides a command line into the words to parse, a line for each flag with no effect, and one for each refusal."""
    kept, notes, refusals = [], {}, {}
    for word in words:
        name = word if word in _BY_NAME else word.partition("=")[0]
        if (rule := _BY_NAME.get(name)) is None:
            kept.append(word)
        elif rule.instead:
            refusals[name] = rule.message(name)
        else:
            notes[name] = rule.message(name)
    return kept, list(notes.values()), list(refusals.values())
