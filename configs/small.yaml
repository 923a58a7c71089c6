# The small models that the tests use: 650 MB to download, and less accurate than the defaults.
http_options:
  host: 127.0.0.1
  port: 8000

controller_options:
  runtime_env:
    env_vars: &processes
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: parley.processes.prepare  # see docs/configuration.md
      RAY_worker_niceness: "0"  # or any other busy process on the machine comes before the engines

applications:
  - name: parley
    import_path: parley.serve:build
    runtime_env:
      env_vars: *processes
    args:
      workers:
        replicas: 1
        device: auto
      models:
        llm:
          task: generate
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          aliases: [ensemble, tensorrt_llm_bls]
          engine: auto
          quantization: none
          exclude_input_in_output: true
        asr:
          task: transcribe
          source: facebook/wav2vec2-base-960h
          aliases: [kaldi_online, nova-3, nova-3-general, whisper-1, gpt-4o-transcribe-diarize]
          quantization: auto
