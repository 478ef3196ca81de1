from ascend_llm.cli import main

main()
