# Speech alone, on Whisper: 99 languages, and 1 GB to download. On a GPU, take openai/whisper-large-v3-turbo.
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
      models:
        asr:
          task: transcribe
          source: openai/whisper-small
          aliases: [kaldi_online, nova-3, nova-3-general, whisper-1, gpt-4o-transcribe-diarize]
