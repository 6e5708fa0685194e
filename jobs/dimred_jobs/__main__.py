from dimred_jobs.main import main

if __name__ == "__main__":
    main()
